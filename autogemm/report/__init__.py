"""Results for people: their wording, and an HTML page that needs no script and no network."""
