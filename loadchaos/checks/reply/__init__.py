"""Is each reply what its request was promised?"""
