"""Sphinx's settings, for ``make docs``."""

project = html_title = "cubesr"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxarg.ext"]
html_theme = "furo"
html_static_path = html_css_files = ["site.css"]
html_show_copyright = False
myst_heading_anchors = 3
nitpicky = True
smartquotes = False  # it would join the two hyphens of an option

autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # most are aliases of private modules; the docstrings say what each takes
napoleon_custom_sections = ["Returns"]  # prose, with no line of types
napoleon_use_param = False  # parameters that share a description stay together
toc_object_entries_show_parents = "hide"
