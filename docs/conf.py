"""Sphinx configuration."""

from docutils import nodes

project = "trio_pgpool"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib_trio"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = project
html_show_copyright = False
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
python_maximum_signature_line_length = 90

# Every name of Trio's that the manual mentions is on this page. Linking by rule, and not
# through a downloaded inventory, lets the manual build offline.
TRIO_REFERENCE = "https://trio.readthedocs.io/en/stable/reference-core.html"


def link_to_trio(app, env, node, text):
    target = node["reftarget"]
    if target.startswith("trio."):
        return nodes.reference("", "", text, internal=False, refuri=f"{TRIO_REFERENCE}#{target}")
    return None


def setup(app):
    app.connect("missing-reference", link_to_trio)
