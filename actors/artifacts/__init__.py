"""Object storage and the formats kept in it."""
