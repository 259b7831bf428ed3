"""See driver.py."""
