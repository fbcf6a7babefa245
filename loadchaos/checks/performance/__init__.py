"""Does the server keep to its thresholds, and keep its speed and its size over time?"""
