"""Sources and sinks, one module for each format."""
