"""Does the server stay up, keep every request moving, and let go of those that nobody waits for?"""
