from entoscope.cli import main

raise SystemExit(main())
