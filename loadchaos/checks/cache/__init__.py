"""Does the prefix cache reuse what it has room to keep?"""
