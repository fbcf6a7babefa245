"""Did the load test what it was meant to, and did the tester keep up?"""
