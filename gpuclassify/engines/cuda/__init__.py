"""The engines that run on a GPU."""
