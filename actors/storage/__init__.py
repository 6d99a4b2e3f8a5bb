"""Object stores: a folder, S3 and the Hub."""
