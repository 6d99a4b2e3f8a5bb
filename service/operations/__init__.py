"""What tenants can do with pools, over any protocol: the rules, between the routes and the records."""
