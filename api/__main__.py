from symstep.cli import main

raise SystemExit(main())
