from xkern.cli import main

raise SystemExit(main())
