"""Users' own requests: requests files, and pasted curl commands."""
