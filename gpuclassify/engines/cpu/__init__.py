"""The engines that run on the CPU."""
