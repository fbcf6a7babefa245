from drive.servers import serve

__all__ = ["serve"]
