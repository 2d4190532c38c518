"""What each command does, apart from parsing its arguments and printing its result.

Each workflow joins the lower packages. This file imports none of them, so that a command loads only
the libraries that it needs.
"""
