#!/bin/bash

echo "Started at $(date)"
mpiexec -n 2 --map-by ppr:2:node -wdir /scratch/run /opt/lbann/bin/lbann --prototext=/scratch/run/experiment.prototext
status=$?
echo "Finished at $(date)"
exit ${status}
