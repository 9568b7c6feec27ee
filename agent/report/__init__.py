"""Results for people: tables for a terminal, and one HTML file with no script and nothing to fetch."""
