"""The web server: the page, the HTTP API, and the models that they share."""
