"""What belongs to whole planes and volumes: their statistics, and what is odd about their values."""
