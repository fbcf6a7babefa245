"""Learning the server: its features, sizes, speed and habits."""
