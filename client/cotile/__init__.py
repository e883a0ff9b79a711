"""cotile."""
