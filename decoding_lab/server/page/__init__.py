"""The Gradio page. Its views are in `static`; these modules are what they ask of the server."""
