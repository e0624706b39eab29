# Public data sets that a command can name as its source. docs/catalog.md explains the fields.
format_version: 1
sets:
  netflix:
    description: The Netflix Prize's 100,480,507 ratings of 17,770 films by 480,189 customers
    terms: Research use, with credit. No redistribution or commercial use without Netflix's permission.
    credit: The Netflix Prize data set, Netflix, Inc.
    supply: >-
      Its publisher has withdrawn it. You need either nf_prize_dataset.tar.gz, or combined_data_1.txt to
      combined_data_4.txt with movie_titles.csv. To try pvdask without it, see `pvdask simulate --help`.
    files:
      - name: nf_prize_dataset.tar.gz
        checksum: md5:a8f23d2d76461211c6b4c0ca6df2547d

  movielens-100k:
    description: 100,000 ratings of 1,682 films by 943 users, with their age, gender and occupation
    terms: &movielens-terms Research use, with credit. No redistribution or commercial use without permission.
    credit: &movielens MovieLens, F. M. Harper and J. A. Konstan, GroupLens, ACM TiiS 5(4), 2015
    files:
      - name: ml-100k.zip
        url: https://files.grouplens.org/datasets/movielens/ml-100k.zip
        checksum: sha256:50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229

  movielens-1m:
    description: 1,000,209 ratings of 3,706 films by 6,040 users, with their age, gender and occupation
    terms: *movielens-terms
    credit: *movielens
    files:
      - name: ml-1m.zip
        url: https://files.grouplens.org/datasets/movielens/ml-1m.zip
        checksum: sha256:a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20

  movielens-small:
    description: 100,836 ratings of 9,724 films by 610 users, in the 2018 edition
    terms: Research use, with credit. Redistribution on the same terms. No commercial use without permission.
    credit: *movielens
    files:
      - name: ml-latest-small.zip
        url: https://files.grouplens.org/datasets/movielens/ml-latest-small.zip
        checksum: sha256:696d65a3dfceac7c45750ad32df2c259311949efec81f0f144fdfb91ebc9e436

  jester:
    description: 1,810,455 ratings of 100 jokes by 24,983 users; joke N is column N + 1
    terms: Free for research, with credit.
    credit: Jester, K. Goldberg, T. Roeder, D. Gupta and C. Perkins, Information Retrieval 4(2), 2001
    files:
      - name: jester_dataset_1_1.zip
        url: https://eigentaste.berkeley.edu/dataset/jester_dataset_1_1.zip
        checksum: sha256:cb7841756ded125b15f3d95c9f8241224065e96354c132a46ae4214deeab7615
    reading:
      missing: ["99"]
      by_position: true
      drop: ["0"]  # how many jokes the user rated

  mnist:
    description: 70,000 images of handwritten digits
    terms: Give credit, and see the publisher's terms before redistributing.
    credit: MNIST, Y. LeCun, C. Cortes and C. Burges
    files:
      - name: train-images-idx3-ubyte.gz
        url: https://storage.googleapis.com/cvdf-datasets/mnist/train-images-idx3-ubyte.gz
        checksum: sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609
      - name: train-labels-idx1-ubyte.gz
        url: https://storage.googleapis.com/cvdf-datasets/mnist/train-labels-idx1-ubyte.gz
        checksum: sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c
      - name: t10k-images-idx3-ubyte.gz
        url: https://storage.googleapis.com/cvdf-datasets/mnist/t10k-images-idx3-ubyte.gz
        checksum: sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6
      - name: t10k-labels-idx1-ubyte.gz
        url: https://storage.googleapis.com/cvdf-datasets/mnist/t10k-labels-idx1-ubyte.gz
        checksum: sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6

  mammographic:
    description: 961 breast masses; column 6 says whether each was malignant
    terms: &uci-terms Give credit, and see the set's page in the UCI Machine Learning Repository.
    credit: M. Elter, R. Schulz-Wendtland and T. Wittenberg, UCI Machine Learning Repository
    files:
      - name: mammographic_masses.data
        url: https://archive.ics.uci.edu/ml/machine-learning-databases/mammographic-masses/mammographic_masses.data
        checksum: sha256:072051c896fb14f8f25c64eed30ba1333290af41e6c9ffad4e1ca573daa865a8

  bands:
    description: 540 rotogravure print runs; column 40 says whether the cylinder banded
    terms: *uci-terms
    credit: B. Evans, UCI Machine Learning Repository
    files:
      - name: bands.data
        url: https://archive.ics.uci.edu/ml/machine-learning-databases/cylinder-bands/bands.data
        checksum: sha256:31b4bd7f6cbca567e06199ae8bbe085c00d64657fcb2daad0c214cb4d08076f7
    reading:
      drop: ["1", "2", "3", "4"]  # the date, cylinder, customer and job

  hepatitis:
    description: 155 patients; column 1 says whether each died (1) or lived (2)
    terms: *uci-terms
    credit: G. Gong and B. Cestnik, UCI Machine Learning Repository
    files:
      - name: hepatitis.data
        url: https://archive.ics.uci.edu/ml/machine-learning-databases/hepatitis/hepatitis.data
        checksum: sha256:9971f9d18abb4fc9dd6749eefb0f864b36fa7bdd59f54188c0b148a5c28214bc

  wisconsin:
    description: 699 breast tumours; column 11 says whether each was benign (2) or malignant (4)
    terms: *uci-terms
    credit: W. H. Wolberg, UCI Machine Learning Repository
    files:
      - name: breast-cancer-wisconsin.data
        url: https://archive.ics.uci.edu/ml/machine-learning-databases/breast-cancer-wisconsin/breast-cancer-wisconsin.data
        checksum: sha256:402c585309c399237740f635ef9919dc512cca12cbeb20de5e563a4593f22b64
    reading:
      drop: ["1"]  # a sample number, which repeats

  horse-colic:
    description: 368 horses with colic; column 24 says whether the lesion was surgical
    terms: *uci-terms
    credit: M. McLeish and M. Cecile, UCI Machine Learning Repository
    files:
      - name: horse-colic.data
        url: https://archive.ics.uci.edu/ml/machine-learning-databases/horse-colic/horse-colic.data
        checksum: sha256:270db486c78796143ffa84b4808118b3d4b96d1bd0f70bf22b3bb0bfca21e547
      - name: horse-colic.test
        url: https://archive.ics.uci.edu/ml/machine-learning-databases/horse-colic/horse-colic.test
        checksum: sha256:2c14b28c71da2a4778a6f161819804e032545a1c13f73fddf5d5b220c7ae3853
    reading:
      drop: ["3", "23", "25", "26", "27", "28"]  # the hospital number and the other outcomes
