"""What a run is to do: its settings, names and units of work."""
