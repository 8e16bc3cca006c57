from outlast.cli.main import main

raise SystemExit(main())
