"""The REST service and what supervises jobs and pools. The API process never imports torch."""
