"""The source files of the operator's page, which page.py joins."""
