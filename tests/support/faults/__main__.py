import ast
import sys

from tests.support.faults.patching import call

name, arguments, options = ast.literal_eval(sys.argv.pop(1))
call(name, *arguments, **options)

from mpiinfer.cli.main import main  # noqa: E402 (a fault may need to come first)

sys.exit(main())
