"""Options and displays that several commands share."""
