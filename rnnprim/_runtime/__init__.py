"""What every floor above needs: argument checks, threads and the choice of ISA."""
