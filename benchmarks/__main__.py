from benchmarks.steps import main

if __name__ == "__main__":
    main()
