"""Init jobs on the server: accepted, queued, and each run as a Ray Job."""
