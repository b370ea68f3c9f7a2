"""Logs, figures and the page. Reads records and snapshots; decides nothing."""
