"""Process groups, agreement between ranks, devices and their memory."""
