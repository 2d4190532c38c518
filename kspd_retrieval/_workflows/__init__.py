"""One module for each task of a user. Each joins the parts below, and loads only the libraries that it needs."""
