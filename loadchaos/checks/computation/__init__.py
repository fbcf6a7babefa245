"""Does the server compute the same under load as alone?"""
