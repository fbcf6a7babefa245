"""Recipes, and the ops that follow from a recipe, a seed and an index. It reads no file but a requests file."""
