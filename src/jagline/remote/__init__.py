"""Object storage: requests, the cache of downloads, and local copies of remote folders."""
