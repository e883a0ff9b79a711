"""The protocol's REST form. It needs aiohttp, so it is imported only if http_listen is set."""
