# Trains a small model on pixels. It downloads nothing, and runs on CPUs too:
#
#   dsv train examples/small.yaml --set data=./clips --out run/

data: ./clips
steps: 300

parallel:
  ranks: 2
