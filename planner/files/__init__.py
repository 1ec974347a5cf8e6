"""The files that users keep: table lists and plans. docs/formats.md describes them."""
