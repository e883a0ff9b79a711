"""What the daemon keeps on disk: uploaded models, compiled entries and model names."""
