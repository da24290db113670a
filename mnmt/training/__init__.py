"""Recipes, and the loop that trains their stages."""
