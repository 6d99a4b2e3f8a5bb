"""Settings, logs and access rules, which every other part uses."""
