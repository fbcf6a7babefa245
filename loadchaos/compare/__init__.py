"""Two runs, or two servers, side by side."""
