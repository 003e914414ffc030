"""A sink's folder of Arrow or CSV files, which holds each part once, whenever a crash comes."""
