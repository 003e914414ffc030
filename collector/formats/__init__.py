"""The file formats that sinks and stages write.

arrow/, csv/    the two formats of a sink's data files
folder/         a sink's folder: its file names, its commits, and its reader and writer
annotations     annotations as a table, and their Arrow files
bucket          the names under a prefix that S3 sinks write
shards/         a sharded dataset
npy             the folders of arrays that `frames` and `tensorize` build
spreadsheet     the tables that users bring
base            what a format of data files must provide
rows            a part as a row of a file, and the names of its columns
block_rows      the parts of a block as such rows, a column at a time
checksums       the checksums at the end of a data file
"""
