"""The worker: it sends ops, misbehaves, times and checks. The only part of the tester that uses aiohttp."""
