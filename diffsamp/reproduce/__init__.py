"""The figures and claims of both papers, measured again."""
