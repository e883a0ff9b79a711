"""Reports the daemon's state: as a status, as metrics, and to systemd."""
