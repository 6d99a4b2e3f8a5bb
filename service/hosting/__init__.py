"""What the service runs on: Ray, the Serve deployment, ports and the data folder."""
